"""What a call changes beside its result. The program makes the same change, or the model is refused."""
