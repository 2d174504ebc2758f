"""Write synthetic records with a trained model."""
