"""Runs `llamafactory-cli train` on one rank, with the same YAML file and overrides."""

import os

if __name__ == "__main__":
    os.environ["DISABLE_VERSION_CHECK"] = "1"  # before the import, which would refuse our transformers

    from hf_autotp.integrations.llamafactory.launcher import train

    train()
