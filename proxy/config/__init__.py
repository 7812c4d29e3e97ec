"""The config file: its schema, reading and checking it, plugins and reload."""
