"""From `import tensorflow` to a registered device."""
