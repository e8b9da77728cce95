"""From figures to a verdict, a cost, a ranking and a diagnosis."""
