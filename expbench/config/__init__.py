"""The typed config: how it is composed, checked, completed and compared."""
