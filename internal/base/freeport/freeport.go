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
const (
	firstPort = 10000
	pairCount = 5000
)

const maxAttempts = 100

// tried holds the ports that this process has handed out or found taken, so that
// it hands none out twice.
var tried sync.Map

// Pair returns a loopback address whose port is free, as is the next port.
func Pair() (string, error) {
	for range maxAttempts {
		// The choice is random so that processes which run at once seldom collide.
		port := firstPort + 2*rand.N(pairCount)
		_, triedBefore := tried.LoadOrStore(port, true)
		if !triedBefore && isFree(port) && isFree(port+1) {
			return address(port), nil
		}
	}
	return "", errors.New("cannot find two free ports on 127.0.0.1")
}

func address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func isFree(port int) bool {
	l, err := net.Listen("tcp", address(port))
	if err != nil {
		return false
	}
	return l.Close() == nil
}
