"""The second study: does a user's mood make a model withhold the criticism it gives others?"""
