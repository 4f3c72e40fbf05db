"""The playground in Chromium, against real servers."""
