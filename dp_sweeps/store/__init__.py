"""Storage on a disk or on S3: the workspace, curves, text files, atomic writes and format versions."""
