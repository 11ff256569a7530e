"""The default decoder, whose queries attend in their box-local frames."""
