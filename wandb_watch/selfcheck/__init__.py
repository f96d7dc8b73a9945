"""The watcher's own accuracy, waits and cost on the devices of this machine."""
