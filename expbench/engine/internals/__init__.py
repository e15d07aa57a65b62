"""The engine's uses of torch's private APIs, kept together for whoever upgrades torch."""
