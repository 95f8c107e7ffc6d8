"""Scoring an adapter on rows with answers."""
