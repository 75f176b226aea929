// Package freeport finds loopback ports for throwaway nodes.
package freeport

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
)

// The range lies below both the tasks' dynamic ports and the kernel's ephemeral
// ones, so nothing takes a port by chance before the node has opened it.
const first, pairs = 10000, 5000

var given sync.Map // ports that this process has handed out

// Pair returns an address whose port is free, as is the next.
func Pair() (string, error) {
	for range 100 {
		port := first + 2*rand.N(pairs)
		if _, taken := given.LoadOrStore(port, true); !taken && free(port) && free(port+1) {
			return address(port), nil
		}
	}
	return "", errors.New("cannot find two free ports on 127.0.0.1")
}

func address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func free(port int) bool {
	l, err := net.Listen("tcp", address(port))
	return err == nil && l.Close() == nil
}
