"""Stands for a function that keeps a model on its device."""

import os


def sees(_):
    return {"pid": os.getpid(), "cards": os.environ["ROCR_VISIBLE_DEVICES"]}
