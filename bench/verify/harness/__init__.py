"""The probe for our own loop, where the plan, the recipe and the exchange are all declared."""
