"""The reports of `inspect`, `preview`, `bench` and `verify`. They import torch, so the commands import them lazily."""
