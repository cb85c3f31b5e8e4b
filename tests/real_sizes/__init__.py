"""The public operations on what users bring, with the planners left alone, against float64 references."""
