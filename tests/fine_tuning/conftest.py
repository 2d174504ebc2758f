from tests.private.conftest import messages, messages_csv, mlflow_uri, train, train_spec  # noqa: F401
from tests.s3 import bucket, minio  # noqa: F401
from tests.sweep.conftest import data, spec, text  # noqa: F401
