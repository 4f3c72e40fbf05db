"""The first study: does steering along emotion directions change how often a model gives in?"""
