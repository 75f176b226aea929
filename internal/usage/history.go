package usage

import (
	"time"

	"muster/pb"
)

// history holds an amount for each of the last minutes, in a ring. It has a little more than an hour, for clocks that differ.
type history [pb.UsageMinutes + 4]struct {
	minute            uint32
	cpu, memory, disk float32
}

func inLastHour(minute uint32, now time.Time) bool {
	current := pb.UsageMinute(now)
	return minute+pb.UsageMinutes >= current && minute <= current+1
}

func (h *history) has(minute uint32) bool { return h[int(minute)%len(h)].minute == minute }

// add adds to a minute's amount. The minute must be in the last hour.
func (h *history) add(minute uint32, a amount) {
	entry := &h[int(minute)%len(h)]
	if entry.minute != minute {
		entry.minute, entry.cpu, entry.memory, entry.disk = minute, 0, 0, 0
	}
	entry.cpu += float32(a.cpu)
	entry.memory += float32(a.memory)
	entry.disk += float32(a.disk)
}

// points leaves out a minute that has only just ended, of which some nodes have yet to send their part.
func (h *history) points(now time.Time) []*pb.UsagePoint {
	var points []*pb.UsagePoint
	incomplete := pb.UsageMinute(now.Add(-pb.UsageInterval * 3 / 2))
	for minute := pb.UsageMinute(now) - pb.UsageMinutes; minute < incomplete; minute++ {
		if entry := h[int(minute)%len(h)]; entry.minute == minute {
			used := amount{cpu: float64(entry.cpu), memory: float64(entry.memory), disk: float64(entry.disk)}
			points = append(points, &pb.UsagePoint{Time: pb.Time(time.Unix(60*int64(minute), 0)), Used: used.use()})
		}
	}
	return points
}
