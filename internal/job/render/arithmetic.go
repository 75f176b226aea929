package render

import (
	"math"
	"reflect"
	"strconv"
)

// number is an operand, in both of the forms that an operation may need.
type number struct {
	asInt   int
	asFloat float64
	isInt   bool
}

// toNumber accepts a number of any type, or text that spells one.
func toNumber(value any) (number, error) {
	if text, ok := value.(string); ok {
		if n, err := strconv.Atoi(text); err == nil {
			value = n
		} else if f, err := strconv.ParseFloat(text, 64); err == nil {
			value = f
		}
	}

	v := reflect.ValueOf(value)
	switch {
	case v.CanInt():
		return number{asInt: int(v.Int()), asFloat: float64(v.Int()), isInt: true}, nil
	case v.CanUint():
		return number{asInt: int(v.Uint()), asFloat: float64(v.Uint()), isInt: true}, nil
	case v.CanFloat():
		return number{asInt: int(v.Float()), asFloat: v.Float()}, nil
	default:
		return number{}, safeError("it takes numbers")
	}
}

// intOrZero ignores an error, as Sprig's int does.
func intOrZero(value any) int {
	n, _ := toNumber(value)
	return n.asInt
}

// atoiOrZero ignores an error, as Sprig's atoi does.
func atoiOrZero(text string) int {
	n, _ := strconv.Atoi(text)
	return n
}

// operation is arithmetic on two values that toNumber accepts.
type operation func(a, b any) (any, error)

var (
	add      = newOperation(func(a, b int) int { return a + b }, func(a, b float64) float64 { return a + b })
	subtract = newOperation(func(a, b int) int { return a - b }, func(a, b float64) float64 { return a - b })
	multiply = newOperation(func(a, b int) int { return a * b }, func(a, b float64) float64 { return a * b })
	divide   = newDivision(func(a, b int) int { return a / b }, func(a, b float64) float64 { return a / b })
	modulo   = newDivision(func(a, b int) int { return a % b }, math.Mod)
	minimum  = newOperation(func(a, b int) int { return min(a, b) }, math.Min)
	maximum  = newOperation(func(a, b int) int { return max(a, b) }, math.Max)
)

// newOperation returns an operation that uses onInts if both operands are integers, and else onFloats.
func newOperation(onInts func(a, b int) int, onFloats func(a, b float64) float64) operation {
	return func(left, right any) (any, error) {
		a, err := toNumber(left)
		if err != nil {
			return nil, err
		}
		b, err := toNumber(right)
		if err != nil {
			return nil, err
		}
		if a.isInt && b.isInt {
			return onInts(a.asInt, b.asInt), nil
		}
		return onFloats(a.asFloat, b.asFloat), nil
	}
}

// newDivision is newOperation, and refuses a second operand of zero.
func newDivision(onInts func(a, b int) int, onFloats func(a, b float64) float64) operation {
	op := newOperation(onInts, onFloats)
	return func(a, b any) (any, error) {
		if divisor, err := toNumber(b); err == nil && divisor.asFloat == 0 {
			return nil, safeError("it cannot divide by zero")
		}
		return op(a, b)
	}
}

// swapped returns the operation with its operands in the other order.
func (op operation) swapped() operation {
	return func(b, a any) (any, error) { return op(a, b) }
}
