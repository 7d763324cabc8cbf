"""Telling a full object store from a lost object. Trying again helps only with the second."""

from __future__ import annotations

from ray.exceptions import ObjectStoreFullError, OutOfDiskError

STORE_IS_FULL = (ObjectStoreFullError, OutOfDiskError)
FULL_STORE = (
    "Ray's object store is full, and so is the disk that it spills to, so {} cannot pass through it. Release objects "
    "that your own code holds (`ray memory` lists them), free that disk, or start Ray with a larger "
    "--object-store-memory; a new Trainer then continues the run"
)
