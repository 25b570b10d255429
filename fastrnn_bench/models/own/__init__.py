"""The groups that users make of their own cell, step or model."""
