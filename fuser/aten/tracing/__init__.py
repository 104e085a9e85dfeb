"""How particular ops are traced: which are decomposed, and which are kept whole or corrected."""
