"""What a run writes: its record, its metrics and the trained model."""
