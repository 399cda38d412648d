"""Stages that work on any kind of item."""
