"""What a person sees of a run: progress bars and plots."""
