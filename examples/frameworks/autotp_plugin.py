"""The file for ms-swift's --external_plugins."""

from hf_autotp.integrations.swift import register

register()
