"""Pipes, cursors, contexts and states: what every stage stands on."""
