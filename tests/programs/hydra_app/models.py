class Line:
    def __init__(self, slope):
        self.slope = slope

    def predict(self, x):
        return self.slope * x


class Power:
    def __init__(self, exponent):
        self.exponent = exponent

    def predict(self, x):
        return x**self.exponent
