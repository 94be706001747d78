"""The drafter that ships with the library, and the model that it learnt from."""

from pathlib import Path

FOLDER = Path(__file__).with_name("smollm2-135m-instruct")
EMBEDDING_SHAPE, FINGERPRINT = (49152, 576), "a5e0073f4e969a5a"
