// Package hostuse reads how much of the host's CPU, memory and disk is in use, by all of its processes.
package hostuse

import (
	"github.com/prometheus/procfs"

	"muster/internal/base/diskroom"
	"muster/pb"
)

const mebibyte = 1 << 20

// Reading is the state of the host at one time. What cannot be read is zero.
type Reading struct {
	cores                    int
	busySeconds, idleSeconds float64 // of all cores, since the boot
	memory, availableMemory  uint64  // bytes
	disk                     diskroom.Space
}

// Read takes a reading. Its disk is the one that dir is on.
func Read(dir string) Reading {
	var r Reading
	r.disk, _ = diskroom.SpaceAt(dir)
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return r
	}
	if stat, err := proc.Stat(); err == nil {
		cpu := stat.CPUTotal
		r.cores = len(stat.CPU)
		r.busySeconds = cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ
		r.idleSeconds = cpu.Idle + cpu.Iowait + cpu.Steal
	}
	if info, err := proc.Meminfo(); err == nil && info.MemTotalBytes != nil && info.MemAvailableBytes != nil {
		r.memory, r.availableMemory = *info.MemTotalBytes, *info.MemAvailableBytes
	}
	return r
}

// Size returns all that the host has, with each core counted as coreMHz.
func (r Reading) Size(coreMHz float64) *pb.Use {
	return &pb.Use{CpuMhz: float64(r.cores) * coreMHz, MemoryMib: float64(r.memory) / mebibyte, DiskMib: float64(r.disk.Bytes) / mebibyte}
}

// UsedSince returns what is in use. The CPU is the mean since an earlier reading.
func (r Reading) UsedSince(earlier Reading, coreMHz float64) *pb.Use {
	used := &pb.Use{
		MemoryMib: float64(r.memory-min(r.memory, r.availableMemory)) / mebibyte,
		DiskMib:   float64(r.disk.Bytes-r.disk.FreeBytes) / mebibyte,
	}
	busy, idle := r.busySeconds-earlier.busySeconds, r.idleSeconds-earlier.idleSeconds
	if busy > 0 && idle >= 0 {
		used.CpuMhz = busy / (busy + idle) * float64(r.cores) * coreMHz
	}
	return used
}
