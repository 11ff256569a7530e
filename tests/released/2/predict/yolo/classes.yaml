names:
  0: ship
  1: car
