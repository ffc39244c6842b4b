"""Decides where each weight is kept, and predicts the speed."""
