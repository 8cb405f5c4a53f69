"""The fused recurrent ops."""
