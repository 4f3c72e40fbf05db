"""The root command, `chat`, and what every command shares: options and the terminal."""
