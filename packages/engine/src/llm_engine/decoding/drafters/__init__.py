"""The drafters: each guesses a sequence's next tokens, on the device."""
