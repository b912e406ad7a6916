"""Predicting a run's memory and operations, and choosing settings that fit."""
