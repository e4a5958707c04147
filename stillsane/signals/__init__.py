"""What is measured in answers. Each signal is declared once, beside its code; `catalog` has them all."""
