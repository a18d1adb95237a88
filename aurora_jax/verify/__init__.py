"""Scores, cyclone tracks, extremes, figures and reports, for any forecast in WeatherBench's layout."""
