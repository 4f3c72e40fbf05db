"""Running a study: plan its cells, get the replies, and have them judged."""
