"""The release. The extension's SQL changes only with the first two numbers."""

VERSION = "0.3.0"
