"""What comes out of a stored run: its report, the transcripts in it, and exports."""
