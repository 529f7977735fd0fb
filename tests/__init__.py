"""The environment of the tests, which the libraries read when they are imported."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 2_000_000:  # httpcore2 2.19 would fail the oracles' downloads
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "2000000"
