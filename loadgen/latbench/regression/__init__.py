"""The regression gate: result -> readings -> baseline from the history -> findings -> verdict."""
