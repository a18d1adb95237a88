"""Figures, each a Matplotlib `Figure` made without pyplot, so none needs a display."""
