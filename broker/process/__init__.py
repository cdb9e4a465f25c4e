"""What every kind of process of a node needs: its start, its loop and its errors."""
