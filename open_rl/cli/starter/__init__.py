"""The starter takes a folder, and fills it with a config that trains at once and with its data."""
