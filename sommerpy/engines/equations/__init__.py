"""What the routes share: terms and residuals as parts of a system of equations."""
