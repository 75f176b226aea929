package web

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"muster/pb"
)

// gauge shows how much of a resource is reserved.
type gauge struct {
	Name string
	// Amount is as in "1.5 of 4 GiB".
	Amount   string
	fraction float64
}

// Width returns the length of the gauge's bar.
func (g gauge) Width() string { return formatPercent(g.fraction) }

// Percent returns the reserved share as people read it.
func (g gauge) Percent() string { return fmt.Sprintf("%.0f%%", 100*g.fraction) }

// NearlyFull reports whether little of the resource is left.
func (g gauge) NearlyFull() bool { return g.fraction >= 0.9 }

// newGauge takes amounts in the first of the units, each of which is factor times
// the one before. It shows them in the largest unit that the capacity reaches.
func newGauge(name string, used, capacity int64, factor float64, units ...string) gauge {
	scale := 1.0
	for len(units) > 1 && float64(capacity) >= scale*factor {
		scale *= factor
		units = units[1:]
	}
	// FtoaWithDigits cuts digits off, so half of the last one is added to round.
	format := func(n int64) string { return humanize.FtoaWithDigits(float64(n)/scale+0.05, 1) }
	return gauge{
		Name:     name,
		Amount:   fmt.Sprintf("%s of %s %s", format(used), format(capacity), units[0]),
		fraction: float64(used) / float64(max(1, capacity)),
	}
}

func cpuGauge(load *pb.Load) gauge {
	return newGauge("CPU", load.GetCpuUsed(), load.GetCpu(), 1000, "MHz", "GHz", "THz")
}

func memoryGauge(load *pb.Load) gauge {
	return newGauge("Memory", load.GetMemoryUsed(), load.GetMemory(), 1024, "MiB", "GiB", "TiB")
}

func loadGauges(load *pb.Load) []gauge { return []gauge{cpuGauge(load), memoryGauge(load)} }

func nodeGauges(n *pb.Node) []gauge {
	used, capacity := n.GetUsed(), n.Info.GetCapacity()
	return loadGauges(&pb.Load{
		CpuUsed:    int64(used.GetCpu()),
		Cpu:        int64(capacity.GetCpu()),
		MemoryUsed: int64(used.GetMemory()),
		Memory:     int64(capacity.GetMemory()),
	})
}
