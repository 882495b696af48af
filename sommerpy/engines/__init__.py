"""The routes to the likelihood, and the planner that picks one."""
