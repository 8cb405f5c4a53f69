"""Binding a program to sizes, and running it."""
