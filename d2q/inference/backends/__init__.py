"""The runtimes that execute a network on tiles."""
