"""Bazel's entry point, which must be a script."""

import sys

import pytest

sys.exit(pytest.main(sys.argv[1:]))
