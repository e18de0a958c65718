"""The `gcdm-fast` command. Commands import torch only once they run, so that help is quick."""
